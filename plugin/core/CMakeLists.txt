add_library(l2norm_core STATIC cosine.cc operators.cc problem.cc)
# The C ABI's headers are installed side by side, so they include each other by bare name.
target_include_directories(l2norm_core PUBLIC .. .)
install(FILES l2norm_problem.h l2norm_thread_pool.h TYPE INCLUDE)
