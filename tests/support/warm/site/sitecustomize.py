import warm_client

warm_client.hand_over()
