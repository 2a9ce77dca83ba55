// A thread's 8 elements of a warp's run, moved 16 bytes at a time where rows are aligned.
//
// Types are chosen by branches that a whole block takes alike, and that the compiler removes where
// cases.cuh makes them constants. `fetch` only issues loads and `widen` converts them, so that a
// thread has all of its loads in flight before it waits for the first.
#pragma once

#include "kernels/cuda/common/tasks.cuh"
#include "kernels/math/rounding.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {

inline constexpr int kPack = kRunLength / kWarpSize;

template <class T>
struct Pack {
  T item[kPack];
  SLIMSTEP_INLINE T& operator[](int i) { return item[i]; }
  SLIMSTEP_INLINE const T& operator[](int i) const { return item[i]; }
};

SLIMSTEP_INLINE int lane_offset() { return lane_index() * kPack; }

/// Rows of an odd length are not aligned for wide accesses. Their elements are dealt to the lanes
/// in turn, so that the narrow ones are coalesced. It depends on the shape alone, as sums must.
SLIMSTEP_INLINE int stride_for(std::int64_t cols) { return cols % kPack == 0 ? 1 : kWarpSize; }

/// A count that is only compared with places in one pack needs no 64 bits.
SLIMSTEP_INLINE int up_to_a_pack(std::int64_t count) {
  return static_cast<int>(lesser<std::int64_t>(count, kPack));
}

SLIMSTEP_INLINE int up_to_a_run(std::int64_t count) {
  return static_cast<int>(lesser<std::int64_t>(count, kRunLength));
}

/// Where a thread's elements are. `count` is below kPack, or zero, at the end of the data.
struct Slice {
  std::int64_t index;
  int count;
  int stride = 1;
  bool is_wide = false;  ///< Known to be aligned in every array, and whole or empty.

  SLIMSTEP_INLINE Slice(std::int64_t index, std::int64_t end)
      : index(index), count(up_to_a_pack(greater<std::int64_t>(end - index, 0))) {}

  /// This lane's share of the run that starts at `begin`.
  SLIMSTEP_INLINE Slice(std::int64_t begin, std::int64_t end, int stride)
      : Slice(of_run(begin, up_to_a_run(greater<std::int64_t>(end - begin, 0)), stride)) {}

  /// The same, where `left` elements follow `begin`. That may be more than a run, or negative.
  static SLIMSTEP_INLINE Slice of_run(std::int64_t begin, int left, int stride) {
    const int first = stride == 1 ? lane_offset() : lane_index();
    const auto after = static_cast<unsigned>(greater(left - first, 0));
    Slice slice(begin + first, 0);
    slice.count = static_cast<int>(
        lesser<unsigned>(stride == 1 ? after : (after + kWarpSize - 1) / kWarpSize, kPack));
    slice.stride = stride;
    return slice;
  }

  static SLIMSTEP_INLINE Slice wide(std::int64_t begin, int left) {
    Slice slice(begin + lane_offset(), 0);
    slice.count = lane_offset() < left ? kPack : 0;
    slice.is_wide = true;
    return slice;
  }

  [[nodiscard]] SLIMSTEP_INLINE bool is_present() const { return count != 0; }

  /// Whether element `i` exists.
  [[nodiscard]] SLIMSTEP_INLINE bool has(int i) const { return is_wide ? is_present() : i < count; }

  [[nodiscard]] SLIMSTEP_INLINE Slice only_if(bool exists) const {
    Slice kept = *this;
    if (!exists) kept.count = 0;
    return kept;
  }

  /// How far element `i` is from the first.
  [[nodiscard]] SLIMSTEP_INLINE int at(int i) const { return i * stride; }

  /// The same places in an array whose element 0 lines up with this one's `origin`.
  [[nodiscard]] SLIMSTEP_INLINE Slice from(std::int64_t origin) const {
    Slice moved = *this;
    moved.index -= origin;
    return moved;
  }
};

/// Whether one aligned access of `bytes` may start at `address`.
SLIMSTEP_INLINE bool is_whole(const void* address, Slice slice, unsigned bytes = 16) {
  return slice.is_wide || (slice.count == kPack && slice.stride == 1 &&
                           reinterpret_cast<std::uintptr_t>(address) % bytes == 0);
}

SLIMSTEP_INLINE void unpack(uint4 words, Pack<Bits>& into, int first) {
  into[first] = words.x;
  into[first + 1] = words.y;
  into[first + 2] = words.z;
  into[first + 3] = words.w;
}

/// The slice's bytes as they lie in memory. Missing elements read as zero.
SLIMSTEP_INLINE Pack<Bits> fetch(const void* data, Dtype dtype, Slice slice) {
  Pack<Bits> raw{};
  if (dtype == Dtype::F32) {
    const float* from = static_cast<const float*>(data) + slice.index;
    if (is_whole(from, slice)) {
      const Sector sector = get(reinterpret_cast<const Sector*>(from), slice.is_present());
      unpack(sector.low, raw, 0);
      unpack(sector.high, raw, 4);
    } else {
      SLIMSTEP_UNROLL
      for (int i = 0; i < kPack; ++i) raw[i] = as_bits(get(from + slice.at(i), slice.has(i)));
    }
  } else {
    const std::uint16_t* from = static_cast<const std::uint16_t*>(data) + slice.index;
    if (is_whole(from, slice)) {
      unpack(get(reinterpret_cast<const uint4*>(from), slice.is_present()), raw, 0);
    } else {
      SLIMSTEP_UNROLL
      for (int i = 0; i < kPack; ++i) {
        raw[i / 2] |= Bits{get(from + slice.at(i), slice.has(i))} << (i % 2 * 16);
      }
    }
  }
  return raw;
}

SLIMSTEP_INLINE Pack<Bits> fetch(const Input& input, Slice slice) {
  return fetch(input.data, input.dtype, slice);
}

template <class Element>
SLIMSTEP_INLINE auto pack_of(Element element) {
  Pack<decltype(element(0))> pack;
  SLIMSTEP_UNROLL
  for (int i = 0; i < kPack; ++i) pack[i] = element(i);
  return pack;
}

SLIMSTEP_INLINE Pack<float> widen(const Pack<Bits>& raw, Dtype dtype) {
  auto half = [&](int i) { return i % 2 == 0 ? raw[i / 2] & 0xFFFFU : raw[i / 2] >> 16; };
  if (dtype == Dtype::F32) return pack_of([&](int i) { return as_floats(raw[i]); });
  if (dtype == Dtype::BF16) return pack_of([&](int i) { return from_bf16(half(i)); });
  return pack_of([&](int i) { return from_f16(half(i)); });
}

SLIMSTEP_INLINE Pack<float> load(const float* data, Slice slice) {
  return widen(fetch(data, Dtype::F32, slice), Dtype::F32);
}

SLIMSTEP_INLINE Sector as_sector(const Pack<float>& x) {
  auto four = [&](int i) {
    return uint4{as_bits(x[i]), as_bits(x[i + 1]), as_bits(x[i + 2]), as_bits(x[i + 3])};
  };
  return {four(0), four(4)};
}

SLIMSTEP_INLINE void store(void* data, Slice slice, const Pack<float>& x) {
  float* to = static_cast<float*>(data) + slice.index;
  if (is_whole(to, slice)) {
    put(reinterpret_cast<Sector*>(to), as_sector(x), slice.is_present());
  } else {
    SLIMSTEP_UNROLL
    for (int i = 0; i < kPack; ++i) put(to + slice.at(i), x[i], slice.has(i));
  }
}

/// Stores the warp's packs as a whole run, in shared memory that is aligned to 16 bytes.
SLIMSTEP_INLINE void stage(float* run, int stride, const Pack<float>& x) {
  if (stride == 1) {
    reinterpret_cast<Sector*>(run)[lane_index()] = as_sector(x);
  } else {
    SLIMSTEP_UNROLL
    for (int i = 0; i < kPack; ++i) run[lane_index() + i * kWarpSize] = x[i];
  }
}

/// Stores the low half of each word, or with `kHalf` 1 the high one.
template <int kHalf = 0>
SLIMSTEP_INLINE void store_16_bits(void* data, Slice slice, const Pack<Bits>& words) {
  std::uint16_t* to = static_cast<std::uint16_t*>(data) + slice.index;
  if (is_whole(to, slice)) {
    auto pair = [&](int i) { return halves_of(words[i], words[i + 1], kHalf); };
    put(reinterpret_cast<uint4*>(to), {pair(0), pair(2), pair(4), pair(6)}, slice.is_present());
  } else {
    SLIMSTEP_UNROLL
    for (int i = 0; i < kPack; ++i) {
      put(to + slice.at(i), static_cast<std::uint16_t>(words[i] >> (16 * kHalf)), slice.has(i));
    }
  }
}

SLIMSTEP_INLINE uint2 fetch_bytes(const void* data, Slice slice) {
  const std::uint8_t* from = static_cast<const std::uint8_t*>(data) + slice.index;
  if (is_whole(from, slice, 8))
    return get(reinterpret_cast<const uint2*>(from), slice.is_present());
  uint2 raw{};
  SLIMSTEP_UNROLL
  for (int i = 0; i < kPack; ++i) {
    (i < 4 ? raw.x : raw.y) |= Bits{get(from + slice.at(i), slice.has(i))} << (i % 4 * 8);
  }
  return raw;
}

SLIMSTEP_INLINE Bits byte_of(uint2 raw, int i) { return byte_in(i < 4 ? raw.x : raw.y, i % 4); }

SLIMSTEP_INLINE void store_bytes(void* data, Slice slice, const Pack<Bits>& codes) {
  std::uint8_t* to = static_cast<std::uint8_t*>(data) + slice.index;
  auto word = [&](int i) { return low_bytes(codes[i], codes[i + 1], codes[i + 2], codes[i + 3]); };
  const uint2 raw{word(0), word(4)};
  if (is_whole(to, slice, 8)) {
    put(reinterpret_cast<uint2*>(to), raw, slice.is_present());
  } else {
    SLIMSTEP_UNROLL
    for (int i = 0; i < kPack; ++i) {
      put(to + slice.at(i), static_cast<std::uint8_t>(byte_of(raw, i)), slice.has(i));
    }
  }
}

/// Elements in one task of an elementwise kernel.
inline constexpr std::int64_t kTaskElements = std::int64_t{4} * kWarps * kRunLength;

/// Shares the runs of [begin, end) among the warps, and calls `body` with each thread's slice.
/// The counter is the same for the whole block: one for each warp makes the kernels spill.
template <class Body>
SLIMSTEP_INLINE void for_each_run(std::int64_t begin, std::int64_t end, Body body) {
  for (std::int64_t first = begin; first < end; first += std::int64_t{kWarps} * kRunLength) {
    if (first + std::int64_t{warp_index()} * kRunLength >= end) break;
    body(Slice(first + std::int64_t{thread_index()} * kPack, end));
  }
}

inline constexpr std::int64_t kTaskRuns = kTaskElements / kRunLength;

/// The same for the runs whose indices are in `indices`. `body` also gets the run's index.
template <class Body>
SLIMSTEP_INLINE void for_each_run(const Runs& runs, Range indices, int stride, Body body) {
  for (std::int64_t first = indices.begin; first < indices.end; first += kWarps) {
    const std::int64_t index = first + warp_index();
    if (index >= indices.end) break;
    const Run run = runs[index];
    body(Slice(run.begin, run.end, stride), index);
  }
}

/// The low words of a slice's global indices. They take two registers until `all` is called.
class Positions {
 public:
  /// Only consecutive elements may cross a row's end.
  SLIMSTEP_INLINE Positions(const Shard& shard, Slice slice)
      : shard_(shard),
        first_(static_cast<Bits>(shard.global_index(slice.index))),
        stride_(slice.stride) {
    if (shard.cols == shard.global_cols || slice.stride != 1) return;
    left_in_row_ = up_to_a_pack(shard.cols - slice.index % shard.cols);
  }

  /// For a slice that is indexed from the start of its row, which needs no division.
  SLIMSTEP_INLINE Positions(const Shard& shard, std::int64_t row, Slice in_row)
      : shard_(shard),
        first_(static_cast<Bits>(shard.global_index(row, in_row.index))),
        stride_(in_row.stride) {}

  [[nodiscard]] SLIMSTEP_INLINE Pack<Bits> all() const {
    if (left_in_row_ == kPack) return pack_of([&](int i) { return first_ + i * stride_; });
    Bits position = first_;
    int left = left_in_row_;
    return pack_of([&](int /*i*/) {
      if (left-- == 0) {
        position += static_cast<Bits>(shard_.global_cols - shard_.cols);
        left = up_to_a_pack(shard_.cols) - 1;
      }
      return position++;
    });
  }

 private:
  const Shard& shard_;
  Bits first_;
  int stride_;
  int left_in_row_ = kPack;
};

}  // namespace slimstep::kernels::SLIMSTEP_TARGET
