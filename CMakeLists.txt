cmake_minimum_required(VERSION 3.25)
project(tokenyard VERSION 0.1.0 LANGUAGES CXX)

set(TOKENYARD_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO if nvcc is found")
option(TOKENYARD_TORCH "Build the PyTorch binding" OFF)
option(TOKENYARD_TESTS "Build the C++ tests" OFF)
option(TOKENYARD_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

include(cmake/cuda.cmake)

# Without fused multiply-adds, every back end and instruction set rounds a sum alike.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;-ffp-contract=off>")
if(TOKENYARD_SANITIZE)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=address,undefined;-fno-sanitize-recover=all>")
  add_link_options(-fsanitize=address,undefined)
endif()

add_subdirectory(src)
if(TOKENYARD_TORCH)
  add_subdirectory(src/torch)
endif()
if(TOKENYARD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
