#include "kernels/operations.h"

#define SLIMSTEP_QUOTE(name) #name
#define SLIMSTEP_NAME_OF(target) SLIMSTEP_QUOTE(target)

namespace slimstep::kernels::SLIMSTEP_TARGET {

// A large matrix is a bucket of its own, and so stays in cache between the phases.
// Small ones are gathered until there is enough work to share between threads.
constinit const Backend kBackend =
    make_backend(SLIMSTEP_NAME_OF(SLIMSTEP_TARGET), 1 << 18, /*has_launches=*/false);

}  // namespace slimstep::kernels::SLIMSTEP_TARGET
