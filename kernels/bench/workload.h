// The arrays and the jobs of one benchmark, and the bytes that one run of them must move.
#pragma once

#include "kernels/bench/rig.h"
#include "kernels/partition.h"

namespace slimstep::kernels::bench {

/// How a matrix or its moments are stored.
enum class Type : std::uint8_t { F32, BF16, F16, Int8 };

/// Each byte counts once for a read and once for a write.
enum class Use : std::uint8_t { Scratch, Read, Write, Rewrite };

class Workload {
 public:
  explicit Workload(const Rig& rig) : rig(rig) {}

  /// Random, of either sign or positive, and never zero: zeros can take a shorter path.
  void* values(std::int64_t count, Type type, Use use, bool is_signed = true);
  float* floats(std::int64_t count, Use use) {
    return static_cast<float*>(values(count, Type::F32, use, /*is_signed=*/false));
  }

  /// `count` items, which repeat those of `pattern`.
  template <class T>
  T* repeated(const std::vector<T>& pattern, std::int64_t count, Use use) {
    return static_cast<T*>(
        filled(pattern.data(), sizeof(T) * pattern.size(), sizeof(T) * count, use));
  }
  template <class T>
  T* one(T value = {}) {
    return repeated<T>({value}, 1, Use::Scratch);
  }

  Input input(const Shard& shard, Type type);
  Weights weights(const Shard& shard, Type type, Use use = Use::Rewrite);
  Moments moments(std::int64_t count, Type type, Use use = Use::Rewrite, bool has_second = true);

  /// Makes a job for each matrix. `run` gives them to the kernel in buckets, as a step does.
  template <class Job, class MakeJob>
  void plan(Kernel<Job> Backend::*kernel, const std::vector<Shard>& matrices, MakeJob make_job) {
    std::vector<std::vector<Job>> buckets;
    std::int64_t room = 0;
    for (const Shard& shard : matrices) {
      if (shard.size() > room) {
        buckets.emplace_back();
        room = rig.backend->bucket_elements;
      }
      buckets.back().push_back(make_job(shard));
      room -= shard.size();
    }
    run = [this, kernel, buckets] {
      for (const std::vector<Job>& jobs : buckets) (rig.backend->*kernel)(jobs, rig.queue);
    };
  }

  const Rig& rig;
  std::function<void()> run;
  std::int64_t bytes_moved = 0;

 private:
  void* filled(const void* pattern, std::int64_t pattern_bytes, std::int64_t bytes, Use use);

  std::vector<Block> blocks_;
};

}  // namespace slimstep::kernels::bench
