import sys

from feedframe.cli import main

sys.exit(main())
