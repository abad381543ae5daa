# The loops outside the kernels rely on the vectorizer. Without contraction, the plain path rounds alike on
# every processor.
target_compile_options(cpu PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O3> -ffp-contract=off -fno-math-errno)
