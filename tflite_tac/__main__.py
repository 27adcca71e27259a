from tflite_tac.cli import main

main()
