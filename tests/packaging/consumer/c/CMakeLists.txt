cmake_minimum_required(VERSION 3.18)
project(consumer C)

find_package(quarry REQUIRED)

add_executable(consumer main.c)
target_link_libraries(consumer PRIVATE quarry::quarry)
