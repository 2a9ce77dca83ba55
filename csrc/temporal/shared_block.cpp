#include "csrc/temporal/shared_block.h"

#include <c10/util/Exception.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <system_error>

namespace slimstep::temporal {
namespace {

/// A member holds a lock on its own byte of the file, which the kernel lifts when it dies.
flock lock_of(int member) {
  flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_start = member;
  lock.l_len = 1;
  return lock;
}

}  // namespace

struct alignas(64) SharedBlock::Header {
  std::atomic<std::uint32_t> turns;  ///< A futex, so it wraps round.
  std::atomic<bool> is_abandoned;
};

SharedBlock::SharedBlock(std::int64_t bytes, int members, int member, const std::string& path)
    : mapped_bytes_(sizeof(Header) + bytes),
      members_(members),
      member_(member),
      file_(path.empty() ? memfd_create("slimstep-node-memory", MFD_CLOEXEC)
                         : open(path.c_str(), O_RDWR | O_CLOEXEC)) {
  auto require = [&](bool succeeded, const char* action) {
    if (succeeded) return;
    const std::string cause = std::generic_category().message(errno);
    if (file_ >= 0) close(file_);
    TORCH_CHECK(false, "cannot ", action, " the node memory of ", bytes, " bytes: ", cause);
  };
  require(file_ >= 0, path.empty() ? "create" : "open another trainer's share of");
  const auto size = static_cast<off_t>(mapped_bytes_);
  if (path.empty()) require(ftruncate(file_, size) == 0, "allocate");
  errno = EINVAL;
  require(lseek(file_, 0, SEEK_END) == size, "agree on the size of");
  flock own = lock_of(member);
  require(members == 1 || fcntl(file_, F_OFD_SETLK, &own) == 0, "lock");
  void* address = mmap(nullptr, mapped_bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0);
  require(address != MAP_FAILED, "map");
  header_ = static_cast<Header*>(address);
}

SharedBlock::~SharedBlock() {
  munmap(header_, mapped_bytes_);
  close(file_);
}

std::string SharedBlock::path() const { return c10::str("/proc/", getpid(), "/fd/", file_); }

std::byte* SharedBlock::data() const { return reinterpret_cast<std::byte*>(header_ + 1); }

bool SharedBlock::is_present(int member) const {
  flock lock = lock_of(member);
  return member == member_ || fcntl(file_, F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

void SharedBlock::wait_for(std::int64_t turns) const {
  constexpr timespec kPatience{0, 100'000'000};
  while (true) {
    const std::uint32_t ended = header_->turns;
    if (static_cast<std::int32_t>(ended - static_cast<std::uint32_t>(turns)) >= 0) return;
    TORCH_CHECK(!header_->is_abandoned, "a trainer that shares this node memory has stopped");
    if (syscall(SYS_futex, &header_->turns, FUTEX_WAIT, ended, &kPatience) == 0) continue;
    for (int member = 0; member < members_; ++member) {
      TORCH_CHECK(is_present(member) || header_->turns != ended, "trainer ", member,
                  " of those that share this node memory has died");
    }
  }
}

void SharedBlock::end_turn() const {
  ++header_->turns;
  syscall(SYS_futex, &header_->turns, FUTEX_WAKE, INT_MAX);
}

void SharedBlock::abandon() const {
  header_->is_abandoned = true;
  syscall(SYS_futex, &header_->turns, FUTEX_WAKE, INT_MAX);
}

}  // namespace slimstep::temporal
