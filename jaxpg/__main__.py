from jaxpg.cli import main

raise SystemExit(main())
