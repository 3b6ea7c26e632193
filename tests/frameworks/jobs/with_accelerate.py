import accelerate
import common

common.seed()
accelerator = accelerate.Accelerator(cpu=True)
network, batches = accelerator.prepare(common.model(), common.loader())
for epoch in (batches, accelerator.skip_first_batches(batches, 5)):
    for x, y in epoch:
        common.step(network, x, y)
common.report(network)
