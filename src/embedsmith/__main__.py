import sys

from embedsmith.cli.main import main

sys.exit(main())
