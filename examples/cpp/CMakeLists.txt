cmake_minimum_required(VERSION 3.25)
project(tokenyard_examples LANGUAGES CXX)

find_package(tokenyard REQUIRED)

add_executable(on_cpu on_cpu.cpp)
target_link_libraries(on_cpu PRIVATE tokenyard::tokenyard)

add_executable(decode decode.cpp)
target_link_libraries(decode PRIVATE tokenyard::tokenyard)

add_executable(packed_block packed_block.cpp)
target_link_libraries(packed_block PRIVATE tokenyard::tokenyard)

add_executable(train train.cpp)
target_link_libraries(train PRIVATE tokenyard::tokenyard)

if(tokenyard_HAS_CUDA)
  add_executable(on_cuda on_cuda.cpp)  # calling the library needs no nvcc
  target_link_libraries(on_cuda PRIVATE tokenyard::tokenyard CUDA::cudart_static)
endif()
