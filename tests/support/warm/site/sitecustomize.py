import warm_bytecode
import warm_client

warm_bytecode.borrow()
warm_client.hand_over()
