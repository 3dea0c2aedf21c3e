# Builds a C++ program around two generated kernels. Write the kernels first: python generate.py FOLDER
cmake_minimum_required(VERSION 3.16)
project(smooth LANGUAGES C CXX)

set(KERNELS "${CMAKE_CURRENT_SOURCE_DIR}/kernels" CACHE PATH "The folder that generate.py wrote")
include("${KERNELS}/flags.cmake")
find_package(OpenMP REQUIRED COMPONENTS C)

add_library(kernels STATIC "${KERNELS}/smooth.c" "${KERNELS}/squash.c")
target_include_directories(kernels PUBLIC "${KERNELS}")
target_compile_options(kernels PRIVATE ${KERNEL_FLAGS})
target_link_libraries(kernels PRIVATE OpenMP::OpenMP_C m)

add_executable(demo main.cpp)
target_link_libraries(demo PRIVATE kernels)
