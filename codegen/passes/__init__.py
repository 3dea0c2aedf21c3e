"""The lowering passes; `tir.codegen.lower` lists them in order."""
