# The binding uses only the stable ABI, so it needs torch's headers and one of its libraries.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_dir OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT EXISTS "${torch_dir}/include/torch/csrc/stable/device.h")
  message(FATAL_ERROR "tokenyard needs torch 2.10 or newer in ${Python_EXECUTABLE}")
endif()

file(GLOB binding_sources CONFIGURE_DEPENDS *.cpp)
add_library(tokenyard_torch MODULE ${binding_sources})
target_include_directories(tokenyard_torch SYSTEM PRIVATE ${torch_dir}/include)
target_include_directories(tokenyard_torch PRIVATE ..)
target_compile_definitions(tokenyard_torch PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
target_link_directories(tokenyard_torch PRIVATE ${torch_dir}/lib)
target_link_libraries(tokenyard_torch PRIVATE tokenyard torch_cpu ${CMAKE_DL_LIBS})
# Keeps our copy of the CUDA runtime apart from torch's.
target_link_options(tokenyard_torch PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS tokenyard_torch LIBRARY DESTINATION tokenyard COMPONENT python)
