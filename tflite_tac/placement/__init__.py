"""Where ops should run, and where a stock runtime will run them."""
