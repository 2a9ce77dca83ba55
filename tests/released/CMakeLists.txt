cmake_minimum_required(VERSION 3.24)
project(write_libtorch LANGUAGES CXX)

find_package(slimstep REQUIRED)
add_executable(write_libtorch write_libtorch.cpp)
target_link_libraries(write_libtorch PRIVATE slimstep::slimstep)
