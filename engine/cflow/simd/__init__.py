"""The vector layer, which is the only code that writes LLVM IR, and the compile cache."""
