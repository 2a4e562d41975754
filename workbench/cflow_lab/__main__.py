from cflow_lab.cli import main

raise SystemExit(main())
