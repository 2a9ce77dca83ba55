#include "tests/emulator/emulator.h"

#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <array>
#include <memory>
#include <stdexcept>

#include "kernels/operations.h"

namespace slimstep::emulator {
namespace {

constexpr unsigned kWarpSize = 32;
constexpr unsigned kMostThreads = 1024;
constexpr std::size_t kStackBytes = std::size_t{128} * 1024;

enum class Status : std::uint8_t { Ready, AtShuffle, AtBarrier, Done };

/// What the compiler's own setjmp saves.
using ResumePoint = std::array<void*, 5>;

struct Fiber {
  std::unique_ptr<char[]> stack;
  ResumePoint resume_point;
  Status status;
  int barriers_met;
  int distance;
  std::uint64_t sent, received;
};

struct Machine {
  std::array<Fiber, kMostThreads> fibers;
  ResumePoint scheduler;
  const std::function<void()>* kernel = nullptr;
  unsigned block = 0, thread = 0;
  Order order = Order::Forward;
  int removed_barrier = -1;
  std::int64_t launches = 0;
} machine;

unsigned in_order(unsigned i, unsigned count) {
  return machine.order == Order::Forward ? i : count - 1 - i;
}

// ucontext only starts a fiber, since swapcontext makes a system call. The C library's longjmp is
// avoided too: AddressSanitizer and _FORTIFY_SOURCE both take a change of stacks for a fault.
// Without `noipa`, GCC lets callers keep values in registers that these seem not to touch.
#if __has_attribute(noipa)
#define SLIMSTEP_CHANGES_STACKS __attribute__((noipa, no_sanitize_address))
#else
#define SLIMSTEP_CHANGES_STACKS __attribute__((noinline, no_sanitize_address))
#endif

SLIMSTEP_CHANGES_STACKS void jump(ResumePoint& to) { __builtin_longjmp(to.data(), 1); }

SLIMSTEP_CHANGES_STACKS void switch_stacks(ResumePoint& from, ResumePoint& to) {
  if (__builtin_setjmp(from.data()) == 0) jump(to);
}

SLIMSTEP_CHANGES_STACKS void start(const ucontext_t& context) {
  if (__builtin_setjmp(machine.scheduler.data()) == 0) setcontext(&context);
}

void suspend(Status status) {
  Fiber& fiber = machine.fibers[machine.thread];
  fiber.status = status;
  switch_stacks(fiber.resume_point, machine.scheduler);
}

void resume(unsigned thread) {
  machine.thread = thread;
  switch_stacks(machine.scheduler, machine.fibers[thread].resume_point);
}

void fiber_main() {
  while (true) {
    suspend(Status::Done);
    (*machine.kernel)();
  }
}

/// Leaves the fiber waiting for a kernel. One that an error stranded starts afresh.
void prepare(unsigned thread) {
  Fiber& fiber = machine.fibers[thread];
  if (fiber.stack && fiber.status == Status::Done) return;
  if (!fiber.stack) fiber.stack.reset(new char[kStackBytes]);
  ASAN_UNPOISON_MEMORY_REGION(fiber.stack.get(), kStackBytes);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fiber.stack.get();
  context.uc_stack.ss_size = kStackBytes;
  context.uc_link = nullptr;
  makecontext(&context, fiber_main, 0);
  machine.thread = thread;
  start(context);
}

unsigned count_with(Status status, unsigned first, unsigned count) {
  unsigned found = 0;
  for (unsigned i = first; i < first + count; ++i) found += machine.fibers[i].status == status;
  return found;
}

/// Runs a warp through its shuffles, until each lane has ended or waits at a barrier.
void run_warp(unsigned first) {
  while (true) {
    for (unsigned i = 0; i < kWarpSize; ++i) {
      const unsigned thread = first + in_order(i, kWarpSize);
      if (machine.fibers[thread].status == Status::Ready) resume(thread);
    }
    const unsigned shuffling = count_with(Status::AtShuffle, first, kWarpSize);
    if (shuffling == 0) return;
    if (shuffling != kWarpSize) throw std::logic_error("only part of a warp reached a shuffle");
    for (unsigned lane = 0; lane < kWarpSize; ++lane) {
      Fiber& fiber = machine.fibers[first + lane];
      fiber.received = machine.fibers[first + (lane ^ fiber.distance)].sent;
      fiber.status = Status::Ready;
    }
  }
}

void run_block(unsigned threads) {
  for (unsigned i = 0; i < threads; ++i) machine.fibers[i].barriers_met = 0;
  while (true) {
    for (unsigned i = 0; i < threads; ++i) machine.fibers[i].status = Status::Ready;
    const unsigned warps = threads / kWarpSize;
    for (unsigned i = 0; i < warps; ++i) run_warp(in_order(i, warps) * kWarpSize);
    const unsigned waiting = count_with(Status::AtBarrier, 0, threads);
    if (waiting == 0) return;
    if (waiting != threads) throw std::logic_error("only part of a block reached a barrier");
  }
}

}  // namespace

void set_order(Order order) { machine.order = order; }
void remove_barrier(int index) { machine.removed_barrier = index; }
std::int64_t launch_count() { return machine.launches; }
Index thread_index() { return {machine.thread}; }
Index block_index() { return {machine.block}; }
const kernels::Backend& backend() { return kernels::SLIMSTEP_TARGET::kBackend; }

void block_barrier() {
  if (machine.fibers[machine.thread].barriers_met++ == machine.removed_barrier) return;
  suspend(Status::AtBarrier);
}

std::uint64_t exchange(std::uint64_t value, int distance) {
  Fiber& fiber = machine.fibers[machine.thread];
  fiber.sent = value;
  fiber.distance = distance;
  suspend(Status::AtShuffle);
  return fiber.received;
}

void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel) {
  if (blocks == 0 || blocks > 0x7FFFFFFFU || threads == 0 || threads > kMostThreads ||
      threads % kWarpSize != 0) {
    throw std::logic_error("invalid launch configuration");
  }
  ++machine.launches;
  machine.kernel = &kernel;
  for (unsigned thread = 0; thread < threads; ++thread) prepare(thread);
  for (unsigned i = 0; i < blocks; ++i) {
    machine.block = in_order(i, blocks);
    run_block(threads);
  }
}

}  // namespace slimstep::emulator
