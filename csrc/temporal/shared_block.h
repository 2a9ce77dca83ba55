// Memory that the processes of a group share, and use in turn.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace slimstep::temporal {

/// It has no name in any file system, so it goes with its last process however that one ends.
class SharedBlock {
 public:
  /// Makes `bytes` of zeros or, given another member's `path()`, joins its block.
  SharedBlock(std::int64_t bytes, int members, int member, const std::string& path);
  SharedBlock(const SharedBlock&) = delete;
  SharedBlock& operator=(const SharedBlock&) = delete;
  ~SharedBlock();

  [[nodiscard]] std::string path() const;
  [[nodiscard]] std::byte* data() const;

  /// Waits until this many turns have ended. Every member must have joined by then: this throws if
  /// one is not there, or has abandoned the block.
  void wait_for(std::int64_t turns) const;
  void end_turn() const;
  void abandon() const;

 private:
  struct Header;

  [[nodiscard]] bool is_present(int member) const;

  std::size_t mapped_bytes_;
  int members_, member_;
  int file_;
  Header* header_;
};

}  // namespace slimstep::temporal
