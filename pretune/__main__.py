from pretune.cli.main import main

main()
