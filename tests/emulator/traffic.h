// Gathers the threads' accesses to one array into the requests that their warps would make.
#pragma once

#include <cstdint>
#include <map>
#include <tuple>
#include <vector>

namespace slimstep::emulator {

struct Access {
  const void* address;
  unsigned bytes;
  bool is_store;
  bool is_present;  ///< A lane that sits an instruction out must still count it.
};

/// Watches an array while it lives. The lanes' nth accesses of one kind make one request.
class Traffic {
 public:
  struct Totals {
    std::int64_t bytes = 0, requests = 0;
    std::int64_t scattered = 0;  ///< Requests whose lanes do not cover one unbroken range.
  };

  Traffic(const void* data, std::int64_t bytes);
  Traffic(const Traffic&) = delete;
  ~Traffic();

  [[nodiscard]] Totals loads() const { return totals(false); }
  [[nodiscard]] Totals stores() const { return totals(true); }

  static bool is_watched() { return !watchers.empty(); }
  static void note(const Access& access);

 private:
  /// The launch, the block, a thread or a warp, the width, and whether it is a store.
  using Kind = std::tuple<std::int64_t, unsigned, unsigned, unsigned, bool>;

  void add(const Access& access);
  [[nodiscard]] Totals totals(bool of_stores) const;

  static inline std::vector<Traffic*> watchers;
  std::uintptr_t begin_, end_;
  std::map<Kind, int> accesses_so_far_;
  std::map<std::pair<Kind, int>, std::vector<std::uintptr_t>> requests_;
};

}  // namespace slimstep::emulator
