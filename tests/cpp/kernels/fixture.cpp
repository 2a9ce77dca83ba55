#include "tests/cpp/kernels/fixture.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <cmath>
#include <cstring>

#ifdef SLIMSTEP_CUDA
#include <cuda_runtime_api.h>
#endif

namespace slimstep::testing {
namespace {

double decode_f16(std::uint16_t code) {
  const int exponent = code >> 10 & 31;
  const int mantissa = code & 1023;
  double size = std::ldexp(exponent == 0 ? mantissa : mantissa + 1024, std::max(exponent, 1) - 25);
  if (exponent == 31) size = mantissa == 0 ? INFINITY : NAN;
  return (code & 0x8000) != 0 ? -size : size;
}

std::uint16_t encode_f16(double value) {
  if (std::isnan(value)) return 0x7E00;
  const int sign = std::signbit(value) ? 0x8000 : 0;
  if (std::isinf(value)) return sign | 0x7C00;
  const int exponent = value == 0 ? -14 : std::max(std::ilogb(value), -14);
  const auto steps = static_cast<int>(std::ldexp(std::abs(value), 10 - exponent));
  return sign | (((exponent + 14) << 10) + steps);
}

}  // namespace

unsigned test_seed() {
  const char* given = std::getenv("SLIMSTEP_TEST_SEED");
  return given == nullptr ? 0 : std::stoul(given);
}

std::vector<Shard> random_shards() {
  std::mt19937 generator(test_seed());
  auto up_to = [&](std::int64_t most) { return static_cast<std::int64_t>(generator() % most) + 1; };
  std::vector<Shard> shards;
  for (const std::int64_t most_cols : {20, 100, 600, 1500}) {
    const std::int64_t cols = generator() % 3 == 0 ? 8 * up_to(most_cols / 8) : up_to(most_cols);
    const std::int64_t rows = up_to(6000 / most_cols + 8);
    const std::int64_t above = up_to(1000) - 1;
    const std::int64_t before = generator() % 2 == 0 ? 0 : up_to(1000);
    shards.push_back({rows, cols, above + rows, cols + 2 * before, above, before});
  }
  return shards;
}

std::vector<Shard> test_shards() {
  constexpr std::int64_t kFar = (std::int64_t{1} << 31) + 5;
  std::vector<Shard> shards = random_shards();
  shards.insert(shards.end(), {Shard::whole(1, 1),
                               Shard::whole(3, 7),
                               Shard::whole(24, 512),
                               Shard::whole(301, 67),
                               Shard::whole(5, 4501),
                               {37, 41, kFar + 99, kFar + 77, kFar, kFar}});
  return shards;
}

Values Array::values() const {
  Values result(size);
  const auto* codes = static_cast<const std::uint16_t*>(data);
  for (std::int64_t i = 0; i < size; ++i) {
    result[i] = dtype == Dtype::F32    ? floats()[i]
                : dtype == Dtype::BF16 ? std::bit_cast<float>(std::uint32_t{codes[i]} << 16)
                                       : decode_f16(codes[i]);
  }
  return result;
}

void Array::set(std::int64_t index, double value) const {
  const auto single = static_cast<float>(value);
  if (dtype == Dtype::F32) {
    floats()[index] = single;
  } else {
    static_cast<std::uint16_t*>(data)[index] =
        dtype == Dtype::BF16 ? std::bit_cast<std::uint32_t>(single) >> 16 : encode_f16(value);
  }
}

void* Memory::allocate(std::int64_t bytes, int alignment) {
#ifdef SLIMSTEP_CUDA
  if (target_.is_gpu) {
    void* data = nullptr;
    if (cudaMallocManaged(&data, std::max<std::int64_t>(bytes, 1)) != cudaSuccess) {
      throw std::bad_alloc();
    }
    blocks_.emplace_back(data, cudaFree);
    return std::memset(data, 0xFF, bytes);
  }
#endif
  if (kAddressSanitizer) {
    const std::int64_t lead = placement_() % 2 == 0 ? 0 : placement_() % 64 / alignment * alignment;
    void* block = nullptr;
    if (posix_memalign(&block, 64, lead + bytes) != 0) throw std::bad_alloc();
    blocks_.emplace_back(block, std::free);
    ASAN_POISON_MEMORY_REGION(block, lead);
    return std::memset(static_cast<char*>(block) + lead, 0xFF, bytes);
  }
  const std::int64_t page = sysconf(_SC_PAGESIZE);
  const std::int64_t usable = (bytes + page - 1) / page * page;
  const std::int64_t total = usable + 2 * page;
  void* base = mmap(nullptr, total, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) throw std::bad_alloc();
  blocks_.emplace_back(base, [total](void* block) { munmap(block, total); });
  char* first = static_cast<char*>(base) + page;
  mprotect(first, usable, PROT_READ | PROT_WRITE);
  const bool guard_end = target_.order == emulator::Order::Forward;
  return std::memset(guard_end ? first + usable - bytes : first, 0xFF, bytes);
}

Array Memory::poisoned(std::int64_t size, Dtype dtype) {
  const int width = dtype == Dtype::F32 ? 4 : 2;
  return {allocate(size * width, width), size, dtype};
}

Array Memory::array(const Values& values, Dtype dtype) {
  const Array result = poisoned(std::ssize(values), dtype);
  for (std::int64_t i = 0; i < result.size; ++i) result.set(i, values[i]);
  return result;
}

Array Memory::random(std::int64_t size, Dtype dtype, double least) {
  std::uniform_int_distribution<int> steps(static_cast<int>(least * 128), 128);
  Values values(size);
  for (double& value : values) value = steps(generator) / 128.0;
  return array(values, dtype);
}

void Memory::finish() const {
#ifdef SLIMSTEP_CUDA
  if (target_.is_gpu) {
    ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);
  }
#endif
}

::testing::AssertionResult close(const Values& actual, const Values& expected, double relative,
                                 double absolute) {
  if (actual.size() != expected.size()) return ::testing::AssertionFailure() << "sizes differ";
  for (std::size_t i = 0; i < actual.size(); ++i) {
    if (!(std::abs(actual[i] - expected[i]) <= relative * std::abs(expected[i]) + absolute)) {
      return ::testing::AssertionFailure()
             << "element " << i << " is " << actual[i] << ", and should be " << expected[i];
    }
  }
  return ::testing::AssertionSuccess();
}

double last_place(Dtype dtype) {
  return dtype == Dtype::F32 ? 1e-5 : dtype == Dtype::BF16 ? 0x1p-7 : 0x1p-10;
}

std::string describe(const Shard& shard) {
  return std::to_string(shard.rows) + " x " + std::to_string(shard.cols);
}

SLIMSTEP_ON_EVERY_TARGET(KernelTest);

}  // namespace slimstep::testing
