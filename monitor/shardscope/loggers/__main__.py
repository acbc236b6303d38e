import sys

from shardscope.loggers.relay import main

main(int(sys.argv[1]))
