from metricsbus.cli import main

raise SystemExit(main())
