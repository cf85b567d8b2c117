from jaxplan.cli import main

main()
