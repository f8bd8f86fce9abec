from sharded_tbe.cli import main

if __name__ == "__main__":
    main()
