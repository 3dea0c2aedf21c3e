from tir.cli import main

raise SystemExit(main())
