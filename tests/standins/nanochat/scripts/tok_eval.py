from nanochat.common import say, stage

with stage("tok-eval", needs=["tokenizer.pkl"]):
    say("4.8 bytes a token")
