import sys

from hpcpower_collector.main import main

sys.exit(main())
