"""python -m hpcpower.cli"""

from hpcpower.cli.main import main

main(prog_name="hpcpowerctl")
