#include <limits>

#include "kernels/operations.h"

namespace slimstep::kernels {

// Launches are what a bucket costs here, so only the workspace limits it.
constinit const Backend SLIMSTEP_TARGET::kBackend =
    make_backend("cuda", std::numeric_limits<std::int64_t>::max(), /*has_launches=*/true);

#ifndef SLIMSTEP_EMULATED
const Backend& cuda_backend() { return SLIMSTEP_TARGET::kBackend; }
#endif

}  // namespace slimstep::kernels
