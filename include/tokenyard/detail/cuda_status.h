// These give the state of CUDA, for error reports. They are private, and may change.
#pragma once

namespace tokenyard::detail {

/// Each is 1000 * major + 10 * minor, or 0 if there is none.
struct CudaVersions {
  int runtime = 0;  ///< the one that the library was built with
  int driver = 0;   ///< the newest that the installed driver can run
};

CudaVersions cuda_versions();

/// Throws std::runtime_error if earlier work has left the current GPU unusable.
void check_cuda_is_usable();

}  // namespace tokenyard::detail
