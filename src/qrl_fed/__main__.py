from qrl_fed.cli import main

main()
