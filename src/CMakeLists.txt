file(GLOB host_sources CONFIGURE_DEPENDS core/*.cpp cpu/*.cpp)
file(GLOB kernel_sources CONFIGURE_DEPENDS cuda/*.cu)

# Everything but the CUDA back end. The tests link it with an emulated one too.
add_library(tokenyard_host OBJECT ${host_sources})
target_include_directories(tokenyard_host PUBLIC ../include .)

add_library(tokenyard STATIC $<TARGET_OBJECTS:tokenyard_host>)
add_library(tokenyard::tokenyard ALIAS tokenyard)
target_compile_features(tokenyard PUBLIC cxx_std_20)
target_include_directories(tokenyard PRIVATE .
                           PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)

set(architectures "")
if(TOKENYARD_HAS_CUDA)
  target_sources(tokenyard PRIVATE ${kernel_sources})
  target_link_libraries(tokenyard PRIVATE CUDA::cudart_static)
  set(architectures ${CMAKE_CUDA_ARCHITECTURES})
  if(architectures STREQUAL "native")
    set(architectures ${CMAKE_CUDA_ARCHITECTURES_NATIVE})
  endif()
  list(TRANSFORM architectures REPLACE "-(real|virtual)" "")
  list(JOIN architectures "," architectures)
else()
  target_sources(tokenyard PRIVATE cuda/absent.cpp)
endif()
set_source_files_properties(core/build_info.cpp PROPERTIES COMPILE_DEFINITIONS
  "TOKENYARD_VERSION=\"${PROJECT_VERSION}\";TOKENYARD_CUDA_ARCHITECTURES=\"${architectures}\"")
