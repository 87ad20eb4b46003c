cmake_minimum_required(VERSION 3.13)
project(consumer C)

find_package(PkgConfig REQUIRED)
pkg_check_modules(VIPL REQUIRED IMPORTED_TARGET vipl)

add_executable(dynamic pingpong.c)
target_link_libraries(dynamic PkgConfig::VIPL)

list(TRANSFORM VIPL_STATIC_LDFLAGS REPLACE "^-lvipl$" "-l:libvipl.a")
add_executable(static pingpong.c)
target_include_directories(static PRIVATE ${VIPL_INCLUDE_DIRS})
target_link_libraries(static ${VIPL_STATIC_LDFLAGS})
