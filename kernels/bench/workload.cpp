#include "kernels/bench/workload.h"

#include <cstring>
#include <random>

namespace slimstep::kernels::bench {
namespace {

/// Far more than a branch predictor can learn.
constexpr std::int64_t kPatternLength = std::int64_t{1} << 18;

/// Random words with only the bits of `varied`, and all those of `fixed`.
std::vector<std::uint32_t> random_words(std::int64_t count, std::uint32_t varied,
                                        std::uint32_t fixed) {
  static std::mt19937 generator(7);
  std::vector<std::uint32_t> words(lesser(count, kPatternLength));
  for (std::uint32_t& word : words) word = (generator() & varied) | fixed;
  return words;
}

Dtype float_type(Type type) {
  if (type == Type::F32) return Dtype::F32;
  return type == Type::F16 ? Dtype::F16 : Dtype::BF16;
}

}  // namespace

void* Workload::filled(const void* pattern, std::int64_t pattern_bytes, std::int64_t bytes,
                       Use use) {
  if (use != Use::Scratch) bytes_moved += use == Use::Rewrite ? 2 * bytes : bytes;
  if (bytes == 0) return nullptr;
  std::vector<char> piece(ceil_div(lesser(bytes, 4 * kPatternLength), pattern_bytes) *
                          pattern_bytes);
  for (std::int64_t at = 0; at < std::ssize(piece); at += pattern_bytes) {
    std::memcpy(piece.data() + at, pattern, pattern_bytes);
  }
  auto* data = static_cast<char*>(blocks_.emplace_back(rig.allocate(bytes)).get());
  for (std::int64_t at = 0; at < bytes; at += std::ssize(piece)) {
    rig.upload(data + at, piece.data(), lesser<std::int64_t>(std::ssize(piece), bytes - at));
  }
  return data;
}

void* Workload::values(std::int64_t count, Type type, Use use, bool is_signed) {
  struct Format {
    std::int64_t width;
    std::uint32_t signs, varied, fixed;
  };
  // The floats' sizes lie between 2^-7 and 2^-3, and the codes are odd.
  constexpr Format kFormats[] = {{4, 0x80000000U, 0x01FFFFFFU, 0x3C000000U},
                                 {2, 0x80008000U, 0x01FF01FFU, 0x3C003C00U},
                                 {2, 0x80008000U, 0x0FFF0FFFU, 0x20002000U},
                                 {1, 0, 0xFFFFFFFFU, 0x01010101U}};
  const Format& format = kFormats[static_cast<int>(type)];
  const auto words =
      random_words(count, format.varied | (is_signed ? format.signs : 0), format.fixed);
  return filled(words.data(), 4 * std::ssize(words), count * format.width, use);
}

Input Workload::input(const Shard& shard, Type type) {
  // Int8 weights have bf16 gradients here.
  return {values(shard.size(), type == Type::Int8 ? Type::BF16 : type, Use::Read),
          float_type(type)};
}

Weights Workload::weights(const Shard& shard, Type type, Use use) {
  Weights result{.data = values(shard.size(), type, use),
                 .dtype = float_type(type),
                 .stochastic = use == Use::Rewrite,
                 .noise_seed = 1};
  if (type == Type::Int8) {
    result.ranges =
        repeated<AffineRange>({{1e-3F, -0.125F}}, Runs(shard.rows, shard.cols).count(), use);
  }
  return result;
}

Moments Workload::moments(std::int64_t count, Type type, Use use, bool has_second) {
  Moments result{.first = values(count, type, use),
                 .second = has_second ? values(count, type, use, /*is_signed=*/false) : nullptr,
                 .format = type == Type::F32 ? StateFormat::F32 : StateFormat::BF16,
                 .noise_seed = 2};
  if (type == Type::Int8) {
    result.format = StateFormat::Int8;
    result.scales =
        repeated<MomentScales>({{0.1F, 1e-2F, 1e-5F}}, ceil_div(count, kRunLength), use);
  }
  return result;
}

}  // namespace slimstep::kernels::bench
