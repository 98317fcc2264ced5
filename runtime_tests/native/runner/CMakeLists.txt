cmake_minimum_required(VERSION 3.25)
project(l2norm_runner CXX)

add_subdirectory(../../.. l2norm)
find_package(Threads REQUIRED)
add_executable(runner runner.cc)
target_compile_features(runner PRIVATE cxx_std_17)
target_link_libraries(runner PRIVATE l2norm l2norm_core Threads::Threads)
