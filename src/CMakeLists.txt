file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS core/*.cpp cpu/*.cpp)
list(FILTER host_sources EXCLUDE REGEX "/cpu/(simd/[^/]*|runtime/threads.cpp)$")
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS cuda/*.cu)

# The big kernels are templates, and each instance gets a source file of its own.
set(format_list ${CMAKE_CURRENT_SOURCE_DIR}/core/formats/list.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${format_list})
file(READ ${format_list} formats)
string(REGEX REPLACE ".*using Formats =[ \n]*FormatList<([^>]*)>.*" "\\1" formats "${formats}")
string(REGEX MATCHALL "[A-Za-z0-9]+" formats "${formats}")
foreach(format ${formats})
  list(APPEND packed_instances BFloat16,${format} Half,${format})
endforeach()

function(add_instances sources header function job)
  foreach(arguments ${ARGN})
    string(MAKE_C_IDENTIFIER ${function}_${arguments} name)
    set(file ${CMAKE_CURRENT_BINARY_DIR}/instances/${name}.cu)
    file(CONFIGURE OUTPUT ${file} CONTENT "#include \"cuda/gemm/${header}\"
namespace tokenyard::detail::cuda {
template void ${function}<${arguments}>(const Cuda&, const ${job}&, Kernel);
}
")
    list(APPEND ${sources} ${file})
  endforeach()
  set(${sources} ${${sources}} PARENT_SCOPE)
endfunction()
add_instances(kernel_sources portable/kernel.cuh portable_gemm GemmJob BFloat16 Half float double)
add_instances(kernel_sources stream/kernel.cuh dense_stream StreamJob BFloat16 Half float)
add_instances(kernel_sources stream/kernel.cuh packed_stream StreamJob ${packed_instances})
add_instances(sm90_sources sm90/dense/kernel.cuh sm90_gemm GemmJob BFloat16 Half)
add_instances(sm90_sources sm90/fp8_gemm.cuh sm90_fp8_gemm GemmJob BFloat16 Half)
add_instances(sm90_sources sm90/packed/kernel.cuh sm90_packed_gemm GemmJob ${packed_instances})
add_instances(sm90_sources sm90/stream/kernel.cuh wide_team_stream StreamJob ${packed_instances})
set(kernel_sources ${kernel_sources} PARENT_SCOPE)

# Everything but the CUDA back end. The tests link it with an emulated one too.
add_library(tokenyard_host OBJECT ${host_sources})
target_include_directories(tokenyard_host PUBLIC ../include .)
set(host_objects $<TARGET_OBJECTS:tokenyard_host>)

# On x86, GCC interleaves independent instructions only if asked. That speeds these kernels up, but
# makes the AVX2 GEMM take twice as long.
set_property(SOURCE cpu/simd/packed_stream.cpp PROPERTY COMPILE_OPTIONS
             "$<$<CXX_COMPILER_ID:GNU>:-fschedule-insns;-fsched-pressure>")
set(table cpu/simd/kernels.cpp cpu/simd/packed_stream.cpp)

function(add_instruction_set name sources)
  add_library(tokenyard_${name} OBJECT ${sources})
  target_include_directories(tokenyard_${name} PRIVATE ../include .)
  target_compile_definitions(tokenyard_${name} PRIVATE TOKENYARD_ISA=${name})
  target_compile_options(tokenyard_${name} PRIVATE ${ARGN})
  set(host_objects ${host_objects} $<TARGET_OBJECTS:tokenyard_${name}> PARENT_SCOPE)
endfunction()
add_instruction_set(baseline "${table}")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_instruction_set(avx2 "${table}" -mavx2 -mfma -mf16c)
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  add_instruction_set(avx512 "${table}" ${avx512})
  add_instruction_set(avx512_bf16 "cpu/simd/pairs.cpp;cpu/simd/packed_stream.cpp"
                      ${avx512} -mavx512bf16)
  add_instruction_set(amx cpu/simd/pairs.cpp ${avx512} -mavx512bf16 -mamx-tile -mamx-bf16)
endif()

# The binding runs on torch's threads, and must not bring a second OpenMP into the process.
find_package(Threads REQUIRED)
set(thread_library Threads::Threads)
if(TOKENYARD_OPENMP AND NOT TOKENYARD_TORCH)
  find_package(OpenMP COMPONENTS CXX)
  if(OpenMP_CXX_FOUND)
    set(thread_library OpenMP::OpenMP_CXX)
  endif()
endif()
# Only this file is compiled for it, so that a compiler cache shares the rest between builds.
add_library(tokenyard_threads OBJECT cpu/runtime/threads.cpp)
target_include_directories(tokenyard_threads PRIVATE ../include .)
target_link_libraries(tokenyard_threads PRIVATE ${thread_library})
target_link_libraries(tokenyard_host INTERFACE ${thread_library})
list(APPEND host_objects $<TARGET_OBJECTS:tokenyard_threads>)
set(host_objects ${host_objects} PARENT_SCOPE)

add_library(tokenyard STATIC ${host_objects})
target_link_libraries(tokenyard PRIVATE ${thread_library})
add_library(tokenyard::tokenyard ALIAS tokenyard)
target_compile_features(tokenyard PUBLIC cxx_std_20)
target_include_directories(tokenyard PRIVATE .
                           PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)

set(architectures "")
if(TOKENYARD_HAS_CUDA)
  target_sources(tokenyard PRIVATE ${kernel_sources} cuda/runtime/status.cpp
                 cuda/runtime/device_info.cpp cuda/runtime/link.cpp)
  target_link_libraries(tokenyard PRIVATE CUDA::cudart_static)
  set(architectures ${CMAKE_CUDA_ARCHITECTURES})
  if(architectures STREQUAL "native")
    set(architectures ${CMAKE_CUDA_ARCHITECTURES_NATIVE})
  endif()
  list(TRANSFORM architectures REPLACE "-(real|virtual)" "")
  # Only sm_90a has wgmma, and its code runs on no other GPU, so those files are built apart.
  if(architectures MATCHES "(^|;)(90a?|all|all-major)(;|$)")
    add_library(tokenyard_sm90 OBJECT ${sm90_sources})
    target_include_directories(tokenyard_sm90 PRIVATE ../include .)
    set_target_properties(tokenyard_sm90 PROPERTIES CUDA_ARCHITECTURES OFF)
    # ccache takes the short -gencode for a debug flag, and then shares nothing between builds.
    target_compile_options(tokenyard_sm90 PRIVATE --generate-code=arch=compute_90a,code=sm_90a
                           -Xptxas=--warn-on-spills)
    if(TOKENYARD_CHECK_PTXAS)
      if(CMAKE_CUDA_FLAGS MATCHES "--Ofast-compile")  # only optimised code can pass the check
        target_compile_options(tokenyard_sm90 PRIVATE --Ofast-compile=0)
      endif()
      set(launcher sh ${PROJECT_SOURCE_DIR}/cmake/check_ptxas.sh ${CMAKE_CUDA_COMPILER_LAUNCHER})
      set_target_properties(tokenyard_sm90 PROPERTIES CUDA_COMPILER_LAUNCHER "${launcher}")
    endif()
    if(TOKENYARD_BOUNDED_WAITS)
      target_compile_definitions(tokenyard_sm90 PRIVATE TOKENYARD_BOUNDED_WAITS)
    endif()
    target_sources(tokenyard PRIVATE $<TARGET_OBJECTS:tokenyard_sm90>)
  endif()
  set_source_files_properties(cuda/gemm/gemm.cu cuda/gemm/stream/stream.cu
    cuda/runtime/device_info.cpp PROPERTIES COMPILE_DEFINITIONS TOKENYARD_HAS_SM90=$<TARGET_EXISTS:tokenyard_sm90>)
  list(JOIN architectures "," architectures)
else()
  target_sources(tokenyard PRIVATE cuda/runtime/absent.cpp)
endif()
set_source_files_properties(core/build_info.cpp PROPERTIES COMPILE_DEFINITIONS
  "TOKENYARD_VERSION=\"${PROJECT_VERSION}\";TOKENYARD_CUDA_ARCHITECTURES=\"${architectures}\"")
