cmake_minimum_required(VERSION 3.18)
project(consumer CXX)
set(CMAKE_CXX_STANDARD 17)

find_package(quarry REQUIRED)

add_executable(consumer main.cpp)
target_link_libraries(consumer PRIVATE quarry::allocator)
target_compile_definitions(consumer PRIVATE MUST_BE_CPP17)
