#!/usr/bin/env python
import sys

from kernelhub.commands import manage

if __name__ == "__main__":
    manage.run(sys.argv)
