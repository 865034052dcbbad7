from containerrun.cli.main import main

main()
