from stoix_like.cli.tools import main

main()
