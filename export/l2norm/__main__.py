from l2norm.cli import main

main()
