#pragma once

namespace quarry::detail {

/// Sets the variables that UCX and NCCL need for a pool's memory, unless the user has. Both read
/// them once, so call it as the library is loaded, before `main` can start MPI.
void configure_other_libraries() noexcept;

}  // namespace quarry::detail
