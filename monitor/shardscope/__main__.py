import sys

from shardscope.cli import main

sys.exit(main())
