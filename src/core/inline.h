// These macros serve code that compiles for the host and for the GPU.
#pragma once

#ifdef __CUDACC__
#define TOKENYARD_INLINE __host__ __device__ __forceinline__
/// This is for shared code that calls a back end's own functions, so that nvcc builds one side.
#define TOKENYARD_BACKEND_INLINE __device__ __forceinline__
/// This goes before a template that calls its argument, which may exist on only one side.
#define TOKENYARD_CALLS_ANY _Pragma("nv_exec_check_disable")
#else
#define TOKENYARD_INLINE inline
#define TOKENYARD_BACKEND_INLINE inline
#define TOKENYARD_CALLS_ANY
#endif
