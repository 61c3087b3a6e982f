// CI also compiles this against CCCL 3.1, where the concepts changed.

#define LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE
#include <quarry/interop/cccl.hpp>

static_assert(cuda::mr::resource_with<quarry::CcclResource, cuda::mr::device_accessible>);
static_assert(!cuda::mr::resource_with<quarry::CcclResource, cuda::mr::host_accessible>);
#if CCCL_VERSION < 3001000
static_assert(cuda::mr::async_resource<quarry::CcclResource>);
#else
static_assert(cuda::mr::synchronous_resource<quarry::CcclResource>);
#endif
