"""The stated limits. Past one of them, tir refuses quickly."""

MAX_SIZE_INT32 = 1 << 30  # A symbolic size declared int32: the headroom shows that `n + 7` cannot wrap.
MAX_SIZE = 1 << 40  # Any other extent.
MAX_RANK = 32
MAX_LOOP_DEPTH = 96  # Python's own parser stops at 100 levels of indentation.
MAX_STATEMENT_DEPTH = 200  # Each `elif` is a level, without indentation.
MAX_EXPRESSION_DEPTH = 1000
MAX_EXPRESSION_NODES = 100_000  # Counted as a tree, which is how it prints.
MAX_FILE_BYTES = 16 << 20
MAX_TOKENS = 500_000  # Of Python text, whose syntax tree takes up to 1 KiB for each.
MAX_ALIGNMENT = 1 << 16  # The factor of `storage_align`, in elements.
