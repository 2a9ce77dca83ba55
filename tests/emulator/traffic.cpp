#include "tests/emulator/traffic.h"

#include <algorithm>

#include "tests/emulator/runtime.h"

namespace slimstep::emulator {

Traffic::Traffic(const void* data, std::int64_t bytes)
    : begin_(reinterpret_cast<std::uintptr_t>(data)), end_(begin_ + bytes) {
  watchers.push_back(this);
}

Traffic::~Traffic() { std::erase(watchers, this); }

void Traffic::note(const Access& access) {
  for (Traffic* watcher : watchers) watcher->add(access);
}

void Traffic::add(const Access& access) {
  auto kind = [&](unsigned who) {
    return Kind{launch_count(), block_index().x, who, access.bytes, access.is_store};
  };
  const int nth = accesses_so_far_[kind(thread_index().x)]++;
  const auto address = reinterpret_cast<std::uintptr_t>(access.address);
  if (!access.is_present || address < begin_ || address >= end_) return;
  const unsigned warp = thread_index().x / kernels::SLIMSTEP_TARGET::kWarpSize;
  requests_[{kind(warp), nth}].push_back(address);
}

Traffic::Totals Traffic::totals(bool of_stores) const {
  Totals sums;
  for (const auto& [key, addresses] : requests_) {
    const auto [launch, block, warp, width, is_store] = key.first;
    if (is_store != of_stores) continue;
    const std::size_t bytes = addresses.size() * width;
    const auto [first, last] = std::ranges::minmax(addresses);
    sums.bytes += static_cast<std::int64_t>(bytes);
    sums.requests += 1;
    sums.scattered += last + width - first != bytes;
  }
  return sums;
}

}  // namespace slimstep::emulator
