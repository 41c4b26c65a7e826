# cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.13)
project(sum C CXX)

find_package(collrs 0.1 REQUIRED)

add_executable(sum_cxx sum.cpp)
target_link_libraries(sum_cxx PRIVATE collrs::collrs)

add_executable(sum_static sum.c)
target_link_libraries(sum_static PRIVATE collrs::static)
