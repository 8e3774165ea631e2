from llmb_run.cli.main import main

main()
